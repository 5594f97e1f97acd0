"""Saves a run as it goes, and resumes it: what joins the scheduler to the files."""
