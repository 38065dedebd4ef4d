"""Replays the table in `conformance/cases` without torch. `make operator-store` exports it into `store/`."""
