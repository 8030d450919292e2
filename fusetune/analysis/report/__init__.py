"""One HTML page that says what a results folder found. It has no script, and fetches nothing."""
