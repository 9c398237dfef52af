"""The pages for clinicians and coordinators. They only read: every change is a call to the REST API."""
