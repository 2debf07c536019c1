"""Noticing that a group has failed, finding out why, and telling every rank."""
