"""The colours that the pages and their plots share."""

OUTCOME_COLOURS = {"sat": "#d9542b", "unsat": "#1b8a84", "timeout": "#e0b13c", "other": "#8b6fc0"}
RUN_COLOURS = ("#3b6fd4", "#e08a1e", "#2f9e5b", "#c94f9b", "#7d63c9", "#9a6b45", "#26a6bf", "#777777")
