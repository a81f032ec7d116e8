"""One domain on one filesystem: locks, the writer, publication, validation and capacity."""
