// The place in the console is in the URL's fragment, so it can be bookmarked and needs no routes on the server.

export function linkTo({ handle, pin }, method) {
  return `#${new URLSearchParams({ module: handle, ...(pin && { version: pin }), ...(method && { method }) })}`;
}

export function currentPlace() {
  const place = new URLSearchParams(location.hash.slice(1));
  return { handle: place.get("module"), pin: place.get("version"), method: place.get("method") };
}
