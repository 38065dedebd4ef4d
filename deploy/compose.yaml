# MODELS=/path/to/programs docker compose -f deploy/compose.yaml up
services:
  torchless:
    build: ..
    image: torchless
    command: [serve, /models, --demo]
    ports:
      - 127.0.0.1:8000:8000  # whoever can reach the port can load and unload programs
    volumes:
      - ${MODELS:-./models}:/models:ro
      - cache:/var/cache/torchless
    restart: unless-stopped

volumes:
  cache:
