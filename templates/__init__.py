"""Jinja2 templates, installed as dualvnn.templates."""
