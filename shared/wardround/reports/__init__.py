"""A prediction as other systems file it: a DICOM structured report, or a FHIR DiagnosticReport."""
