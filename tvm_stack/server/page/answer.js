// One streamed answer: its text, its counts and its timing.

import { ApiError } from "./api.js";

const SHORTEST_SPAN = 50; // ms; over less, a rate tells more of the network than of the model

export class Answer {
  text = "";
  reasoning = "";
  finishReason = null;
  usage = null;
  #sentAt = performance.now();
  #first = null; // { time, tokens } when text first arrived
  #lastAt = 0;

  get begun() {
    return Boolean(this.text || this.reasoning);
  }

  /** Takes the events that arrived together. */
  add(events) {
    for (const { choices, usage } of events) {
      const choice = choices?.[0] ?? {};
      this.text += choice.delta?.content ?? choice.text ?? "";
      this.reasoning += choice.delta?.reasoning_content ?? choice.delta?.reasoning ?? "";
      this.finishReason ??= choice.finish_reason;
      this.usage = usage ?? this.usage;
    }
    if (events.length) this.#lastAt = performance.now();
    if (this.begun) this.#first ??= { time: this.#lastAt, tokens: this.usage?.completion_tokens ?? 1 };
    const error = events.find((event) => event.error)?.error;
    if (error) throw new ApiError(error.message ?? "The server failed on this answer.");
  }

  /** The counts are the server's, since a chunk may hold any number of tokens. */
  get speed() {
    if (!this.#first) return "";
    const parts = [];
    if (this.usage) {
      const tokens = this.usage.completion_tokens;
      const [later, span] = [tokens - this.#first.tokens, this.#lastAt - this.#first.time];
      parts.push(`${tokens.toLocaleString("en")} token${tokens === 1 ? "" : "s"}`);
      if (later > 0 && span >= SHORTEST_SPAN) parts.push(`${((1000 * later) / span).toFixed(1)} tokens/s`);
    }
    const wait = Math.round(this.#first.time - this.#sentAt);
    parts.push(`first token in ${wait < 1000 ? `${wait} ms` : `${(wait / 1000).toFixed(2)} s`}`);
    return parts.join(" · ");
  }

  /** What the reader should know of a finished answer, if anything. */
  remark(context, chats) {
    if (this.finishReason !== "length") return this.text ? "" : "The model ended its answer with no text.";
    const advice = chats ? " New chat makes room." : "";
    return this.usage?.total_tokens >= context
      ? `Cut off: the context of ${context.toLocaleString("en")} tokens is full.${advice}`
      : "Cut off at the token limit. Raise Max tokens in Settings for a longer answer.";
  }
}
