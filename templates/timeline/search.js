// Find events by name, and step through them in order of time.

const startOf = ([table, index]) => table.start[index];

class TimelineSearch {
  // `fullNames` has kernels' full names by their short ones.
  constructor(data, palette, fullNames) {
    Object.assign(this, { data, palette, fullNames: new Map(fullNames), tables: Object.values(data.tables) });
    this.find("");
  }

  // Whatever does not match is drawn faint.
  find(text) {
    this.query = text.trim().toLowerCase();
    this.matches = [];
    this.place = -1;
    for (const table of this.tables) {
      const searched = this.query && table.scope !== "run";
      const textOf = (look) => `${look.text}\n${this.fullNames.get(look.text) ?? ""}`.toLowerCase();
      const isMatch = (look) => !searched || textOf(look).includes(this.query);
      this.palette.colour(table, isMatch);
      const matching = searched ? table.looks.map(isMatch) : [];
      if (matching.includes(true)) table.look.forEach((look, index) => matching[look] && this.matches.push([table, index]));
    }
    this.matches.sort((one, other) => startOf(one) - startOf(other));
  }

  // The start of the first match at or after a time.
  nextStart(time) {
    const match = this.matches[firstPlace(this.matches.length, (place) => startOf(this.matches[place]) >= time)];
    return match ? startOf(match) : Infinity;
  }

  // It goes on from the match before while that is in view, and otherwise from the view.
  step(direction, [time, until]) {
    const { matches } = this;
    if (!matches.length) return null;
    const [table, index] = matches[this.place] ?? [];
    if (table && (table.end[index] < time || table.start[index] > until)) this.place = -1;
    const from = this.place >= 0 ? this.place : firstPlace(matches.length, (place) => startOf(matches[place]) >= time) - (direction > 0);
    this.place = (from + direction + matches.length) % matches.length;
    return this.data.event(...matches[this.place]);
  }

  status() {
    if (!this.query) return "";
    const among = this.data.bins ? " among the events in this page" : "";
    if (!this.matches.length) return `No name has “${this.query}”${among}.`;
    return `${this.place >= 0 ? `${(this.place + 1).toLocaleString("en")} of ` : ""}${counted(this.matches.length, "match", "matches")}${among}.`;
  }
}
