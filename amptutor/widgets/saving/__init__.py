"""`widget.save`: a widget's own front end, and in the kernel's place what the kernel answered."""
