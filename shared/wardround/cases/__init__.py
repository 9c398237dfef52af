"""Finding cases, for teaching and prediction alike: sheets, folders, an index of DICOM headers, a PACS."""
