// The place in the console is in the URL's fragment, so it can be bookmarked and needs no routes on the server.

export const linkTo = (module, method) => `#${new URLSearchParams({ module, ...(method && { method }) })}`;

export function currentPlace() {
  const place = new URLSearchParams(location.hash.slice(1));
  return { handle: place.get("module"), method: place.get("method") };
}
