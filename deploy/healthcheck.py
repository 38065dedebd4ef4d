"""The image's health check: exits with 0 if the server in this container is ready."""

import http.client
import os
import ssl

port = int(os.environ.get("TORCHLESS_PORT") or 8000)
if os.environ.get("TORCHLESS_SSL_CERTFILE"):
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # the certificate is for the server's public name
    unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
    connection = http.client.HTTPSConnection("127.0.0.1", port, context=unverified)
else:
    connection = http.client.HTTPConnection("127.0.0.1", port)
connection.request("GET", "/v2/health/ready")
raise SystemExit(connection.getresponse().status != 200)
