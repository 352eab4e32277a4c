// What the browser keeps between visits. A browser may refuse to keep anything, and the page then works without.

function withEach(action) {
  return ["sessionStorage", "localStorage"].map((place) => {
    try {
      return action(window[place], place);
    } catch {
      return null;
    }
  });
}

export const recall = (name) => withEach((storage) => storage.getItem(`microkiln.${name}`)).find(Boolean) ?? "";
export const forget = (name) => withEach((storage) => storage.removeItem(`microkiln.${name}`));

/** For this tab alone, unless `lasting`. */
export function keep(name, value, lasting) {
  forget(name);
  const chosen = lasting ? "localStorage" : "sessionStorage";
  withEach((storage, place) => place === chosen && storage.setItem(`microkiln.${name}`, value));
}
