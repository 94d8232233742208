// The turns, and the earlier conversations that Undo brings back. Both outlast a reload.

import { load, store } from "./storage.js";
import { showTurns, Turn } from "./transcript.js";

const [undoButton, unkept] = ["undo", "unkept"].map((id) => document.getElementById(id));

export class Conversation {
  /** { turns, earlier }, where each of `earlier` is { action, turns }. A state is never changed in place. */
  state;

  constructor() {
    const saved = load("conversation") ?? { all: [], turns: [], earlier: [] };
    const all = saved.all.map(Turn.restored);
    const found = (places) => places.map((place) => all[place]);
    const earlier = saved.earlier.map(({ action, turns }) => ({ action, turns: found(turns) }));
    this.set({ turns: found(saved.turns), earlier });
    window.addEventListener("pagehide", () => this.save()); // with as much of an answer as has come
  }

  get turns() {
    return this.state.turns;
  }

  /** With the name of an `action`, the change can be undone. Without one, earlier changes no longer can. */
  change(turns, action) {
    this.set({ turns, earlier: action ? [...this.state.earlier, { action, turns: this.turns }] : [] });
  }

  undo(earlier = this.state.earlier) {
    this.set({ turns: earlier.at(-1).turns, earlier: earlier.slice(0, -1) });
  }

  set(state) {
    this.state = state;
    showTurns(state.turns);
    undoButton.hidden = !state.earlier.length;
    undoButton.textContent = `Undo ${state.earlier.at(-1)?.action ?? ""}`;
    this.save();
  }

  save() {
    const numbers = new Map(); // so that a turn is stored once
    const places = (turns) => turns.map((turn) => numbers.set(turn, numbers.get(turn) ?? numbers.size).get(turn));
    const turns = places(this.turns);
    const earlier = this.state.earlier.map(({ action, turns }) => ({ action, turns: places(turns) }));
    unkept.hidden = store("conversation", numbers.size ? { all: [...numbers.keys()], turns, earlier } : null);
  }
}
