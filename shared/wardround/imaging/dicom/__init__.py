"""DICOM as scanners and archives write it. pydicom gives pixels and positions; the geometry is worked out here."""
