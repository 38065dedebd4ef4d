"""The one IR that every reader produces, and the pass that removes mutation and aliasing from it."""
