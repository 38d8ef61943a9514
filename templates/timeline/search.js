// Find events by name, and step through them in order of time.

class TimelineSearch {
  constructor(data, palette) {
    Object.assign(this, { data, palette, tables: Object.values(data.tables) });
    this.find("");
  }

  // Whatever does not match is drawn faint.
  find(text) {
    this.query = text.trim().toLowerCase();
    this.matches = [];
    this.place = -1;
    for (const table of this.tables) {
      const searched = this.query && table.scope !== "run";
      const isMatch = (look) => !searched || look.text.toLowerCase().includes(this.query);
      this.palette.colour(table, isMatch);
      const matching = searched ? table.looks.map(isMatch) : [];
      if (matching.includes(true)) table.look.forEach((look, index) => matching[look] && this.matches.push([table, index]));
    }
    this.sorted = false;
  }

  // The first call goes on from `time`, and later ones from the match before.
  step(direction, time) {
    const [{ matches }, startOf] = [this, ([table, index]) => table.start[index]];
    if (!matches.length) return null;
    if (!this.sorted) matches.sort((one, other) => startOf(one) - startOf(other));
    this.sorted = true;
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
