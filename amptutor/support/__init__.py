"""What any layer may need, and nothing numeric: errors, argument checks, files and pytrees."""
