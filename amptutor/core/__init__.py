"""What every other package builds on: number formats, the two program forms, and modes."""
