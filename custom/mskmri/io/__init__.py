"""Files to studies and series: readers, geometry, what a series is, and finding the exams in a folder."""
