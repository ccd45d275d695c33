"""What is made of predictions: metrics, tables, figures, pages and DICOM results."""
