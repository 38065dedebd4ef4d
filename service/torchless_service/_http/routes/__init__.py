"""The routes. Each decodes its request, calls one plain method and encodes the answer."""
