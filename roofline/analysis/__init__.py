"""Runs the steps in order, and gathers what they found into a `Result`."""
