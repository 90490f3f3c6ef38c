"""Turns each part's records into the tables and plots of docs/performance.md."""
