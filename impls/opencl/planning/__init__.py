"""Work-groups, vector widths and terms. These are pure functions, and load no driver."""
