// Keeps the question that a call has asked in the graph's checkpoint, so that any process can resume the graph.
//
// LangGraph runs a paused task again from its start when the graph is resumed. The call must then read the person's
// answer before it tries anything: if a grant or a policy change has allowed the call meanwhile, trying first would run
// it even though the person rejected it. So the call has to know that it was paused.
//
// LangGraph has no public way to learn that, but it does checkpoint the answers that a task has been given. So before
// pausing, a call adds a marker that holds its question to those answers, and looks for the marker when it runs again.

import { createHash } from "node:crypto";

import { interrupt, type LangGraphRunnableConfig } from "@langchain/langgraph";

import { ThimbleError } from "../errors.js";

/** LangGraph's state for one run of a task. `resume` holds the answers to its interrupts, in order. */
interface Scratchpad {
  resume: unknown[];
}

interface Marker<Question> {
  thimbleCall: string;
  question: Question;
}

/** How often each call has been made in each run of a task. The count tells two identical calls apart. */
const callCounts = new WeakMap<Scratchpad, Map<string, number>>();

/** Undefined where the graph cannot pause: outside a task, or with no checkpointer. */
export function scratchpadOf(config?: LangGraphRunnableConfig): Scratchpad | undefined {
  const internals = config?.configurable;
  return internals?.__pregel_checkpointer ? (internals.__pregel_scratchpad as Scratchpad | undefined) : undefined;
}

/** Pauses the graph for one call of a task. */
export class CallInterrupt<Question> {
  readonly #key: string;
  readonly #answers: unknown[];

  /** `call` is a JSON value that distinguishes this call from the task's other calls. */
  constructor(scratchpad: Scratchpad, call: unknown) {
    const digest = createHash("sha256").update(JSON.stringify(call)).digest("hex");
    const calls = callCounts.get(scratchpad) ?? new Map<string, number>();
    const count = (calls.get(digest) ?? 0) + 1;
    calls.set(digest, count);
    callCounts.set(scratchpad, calls);
    this.#key = `${digest}-${count}`;
    this.#answers = scratchpad.resume;
  }

  /** The question that this call asked before the graph was resumed, if any. */
  earlierQuestion(): Question | undefined {
    return this.#answers.find((answer) => this.#isOwnMarker(answer))?.question;
  }

  /** Pauses the graph, and returns the answer once it is resumed. */
  ask(question: Question): unknown {
    if (!this.earlierQuestion()) this.#answers.push({ thimbleCall: this.#key, question });
    // This first interrupt returns the marker, which makes LangGraph checkpoint it. Answers are matched to interrupts
    // by position, so getting our own marker also proves that the next answer is for this call.
    const marker: unknown = interrupt(question);
    if (!this.#isOwnMarker(marker)) {
      throw new ThimbleError(
        "INTERRUPTED",
        "Nothing was done: the resumed run's answer is not for this call. Repeat it.",
      );
    }
    return interrupt(question);
  }

  #isOwnMarker(answer: unknown): answer is Marker<Question> {
    return (Object(answer) as Partial<Marker<Question>>).thimbleCall === this.#key;
  }
}
