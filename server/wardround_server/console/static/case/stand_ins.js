// Numbers that are sent in place of a case's ids and names. Only this page can turn them back.

// Valid as a UID, and as any text.
const PREFIX = "2.25.99999999";
const ANY = /2\.25\.99999999(\d+)/g;

export class StandIns {
  #numbers = new Map();

  for(value) {
    if (!value) return "";
    if (!this.#numbers.has(value)) this.#numbers.set(value, this.#numbers.size);
    return PREFIX + this.#numbers.get(value);
  }

  // Gives a function that puts the true values back into a text.
  restorer() {
    const values = [...this.#numbers.keys()];
    return (text) => text.replace(ANY, (whole, number) => values[number] ?? whole);
  }
}
