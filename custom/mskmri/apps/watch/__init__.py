"""`mskmri watch`: scoring the studies that reach an Orthanc server, unattended."""
