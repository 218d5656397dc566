"""A result folder: its records, its series of fields, its report and pictures."""
