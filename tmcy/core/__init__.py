"""Configs, statuses and the vocabulary that the modules share."""
