// Keeps the question that a call has asked in the graph's checkpoint, so that any process can resume the graph.
//
// A paused call starts again on resume. Were it tried before its answer is read, a grant or a policy change meanwhile
// would run it though it was rejected. LangGraph has no public way to learn whether a call was paused, but it saves the
// answers that a task has been given. So a call that asks first gives itself an answer: a note of its question.

import { createHash } from "node:crypto";

import { interrupt, type LangGraphRunnableConfig } from "@langchain/langgraph";

import { ThimbleError } from "../errors.js";

interface Scratchpad {
  resume: unknown[];
}

interface Note<Question> {
  thimbleCall: string;
  question: Question;
}

/** The calls made so far in each run of a task, which tell two equal calls apart. */
const callsOf = new WeakMap<Scratchpad, Map<string, number>>();

/** Undefined where the graph cannot pause: outside a task, or with no checkpointer. */
export function scratchpadOf(config?: LangGraphRunnableConfig): Scratchpad | undefined {
  const internals = config?.configurable;
  return internals?.__pregel_checkpointer ? (internals.__pregel_scratchpad as Scratchpad | undefined) : undefined;
}

/** For one call of a task. */
export class Questioner<Question> {
  readonly #key: string;
  readonly #answers: unknown[];

  /** `call` is whatever tells it from the task's other calls. */
  constructor(scratchpad: Scratchpad, call: unknown) {
    const digest = createHash("sha256").update(JSON.stringify(call)).digest("hex");
    const calls = callsOf.get(scratchpad) ?? new Map<string, number>();
    const count = (calls.get(digest) ?? 0) + 1;
    callsOf.set(scratchpad, calls.set(digest, count));
    this.#key = `${digest}-${count}`;
    this.#answers = scratchpad.resume;
  }

  earlierQuestion(): Question | undefined {
    return this.#answers.find((answer) => this.#isNote(answer))?.question;
  }

  /** Pauses the graph, and returns the answer once it is resumed. */
  ask(question: Question): unknown {
    if (!this.earlierQuestion()) this.#answers.push({ thimbleCall: this.#key, question });
    // Reading the note is what saves it. Answers go by position, so it also shows that the next is this call's.
    if (!this.#isNote(interrupt(question))) {
      throw new ThimbleError(
        "INTERRUPTED",
        "Nothing was done: the resumed run's answer is not for this call. Repeat it.",
      );
    }
    return interrupt(question);
  }

  #isNote(answer: unknown): answer is Note<Question> {
    return (Object(answer) as Partial<Note<Question>>).thimbleCall === this.#key;
  }
}
