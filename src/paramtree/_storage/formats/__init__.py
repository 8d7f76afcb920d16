"""One module for each file format, and `detect`, which tells them apart."""
