"""The checks behind `doctor`, by subject. They read everything and change nothing."""
