"""Scans by DICOM push, for a PACS that has no DICOMweb."""
