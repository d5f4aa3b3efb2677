"""The HTML report: one page, with its charts and its script inside."""
