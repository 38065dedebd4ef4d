"""The data, errors and facts about this process that every other package shares."""
