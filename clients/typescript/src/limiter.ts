/** Rate limits. Times are milliseconds. */

import { fromWire, toWire } from "./durations.js";
import { type CallError, isUnanswered } from "./errors.js";
import {
  Algorithm,
  RateLimitAction,
  RateLimitRequest,
  type RateLimitResponse,
  Rule,
} from "./gen/index.tallybox.v1.js";
import { cacheMethods } from "./methods.js";
import type { Transport } from "./transport.js";

const rule = (algorithm: Algorithm, limit: number, period: number, more?: object) =>
  Rule.create({ algorithm, limit, period: toWire(period), ...more });

/** At most `limit` in a window that opens at its first charge. */
export const fixedWindow = (limit: number, period: number, more?: { name?: string }) =>
  rule(Algorithm.FIXED_WINDOW, limit, period, more);

/** At most `limit` in any span of one `period`. */
export const slidingWindow = (limit: number, period: number, more?: { name?: string }) =>
  rule(Algorithm.SLIDING_WINDOW, limit, period, more);

/** A bucket that refills evenly, by `limit` in each `period`. */
export const tokenBucket = (
  limit: number,
  period: number,
  more?: { name?: string; burst?: number },
) => rule(Algorithm.TOKEN_BUCKET, limit, period, more);

/** A limiter needs `rules` or a `policy`. */
export interface LimiterOptions {
  /** All must allow a charge, or none of them is charged. */
  rules?: Rule[];
  /** Names rules in the server's settings. */
  policy?: string;
  /** The decision if Tallybox or its Redis gives no answer. The default is to throw. */
  whenUnreachable?: "throw" | "allow" | "deny";
  /** Bounds a decision, and so the wait for a fallback. The default is the client's. */
  timeout?: number;
  /** How long a reservation can be settled. The default is 10 minutes. */
  settleWithin?: number;
}

export interface Charge {
  /** The default is 1. */
  cost?: number;
  /** For the rules of these names, in place of `cost`. */
  costs?: Record<string, number>;
  /** The part of the subject that a policy's `per_subkey` rules count. */
  subkey?: string;
}

export interface Decision {
  allowed: boolean;
  /** On a denial, the time until the same charge could pass. */
  retryAfter: number;
  /** The cost is more than some rule ever allows. */
  neverFits: boolean;
  /** Where each rule stands. Empty for a fallback. */
  rules: RuleStatus[];
  /** The failure that made this a fallback, if it is one. */
  unreachable?: CallError;
}

export interface RuleStatus {
  name: string;
  allowed: boolean;
  limit: number;
  remaining: number;
  /** The time until the allowance is full again. */
  resetAfter: number;
}

/** An estimate that was charged. One that is never settled stays charged. */
export interface Reservation extends Decision {
  /**
   * Replaces the estimate by the true cost, once. False if there was nothing to settle: the
   * reservation was denied, was a fallback, or has run out.
   */
  settle(actual: Omit<Charge, "subkey">): Promise<boolean>;
}

/** Applies the same rules to each subject, such as a user or an address. */
export class Limiter {
  constructor(
    private readonly transport: Transport,
    private readonly options: LimiterOptions,
  ) {}

  /** Charges a subject, exactly once, if every rule allows it. */
  async allow(key: string, charge?: Charge): Promise<Decision> {
    return this.#send(key, RateLimitAction.UNSPECIFIED, charge).then(decisionOf, this.#fallBack);
  }

  /** Tells whether a charge would be allowed, and changes nothing. */
  async peek(key: string, charge?: Charge): Promise<Decision> {
    return this.#send(key, RateLimitAction.PEEK, charge).then(decisionOf, this.#fallBack);
  }

  /** Charges an estimate, for work whose cost is known only afterwards. */
  async reserve(key: string, estimate?: Charge): Promise<Reservation> {
    let reservation = "";
    const terms = { ...estimate, settleWithin: toWire(this.options.settleWithin) };
    const decision = await this.#send(key, RateLimitAction.RESERVE, terms).then((reply) => {
      reservation = reply.reservation;
      return decisionOf(reply);
    }, this.#fallBack);
    const settle: Reservation["settle"] = async (actual) => {
      const terms = { ...actual, subkey: estimate?.subkey, reservation };
      return reservation !== "" && (await this.#send(key, RateLimitAction.SETTLE, terms)).allowed;
    };
    return { ...decision, settle };
  }

  #send(key: string, action: RateLimitAction, terms: object = {}): Promise<RateLimitResponse> {
    const { rules = [], policy = "", timeout } = this.options;
    const request = RateLimitRequest.fromPartial(terms);
    Object.assign(request, { key, action, rules, policy });
    const settling = action === RateLimitAction.SETTLE;
    return this.transport.call(cacheMethods.rateLimit, request, settling ? {} : { timeout });
  }

  #fallBack = (error: unknown): Decision => {
    const allowed = this.options.whenUnreachable === "allow";
    if (!isUnanswered(error) || !(allowed || this.options.whenUnreachable === "deny")) throw error;
    return {
      allowed,
      retryAfter: allowed ? 0 : 1000,
      neverFits: false,
      rules: [],
      unreachable: error,
    };
  };
}

function decisionOf({ allowed, retryAfter, neverFits, rules }: RateLimitResponse): Decision {
  return {
    allowed,
    retryAfter: fromWire(retryAfter),
    neverFits,
    rules: rules.map(({ name, allowed, limit, remaining, resetAfter }) => ({
      name,
      allowed,
      limit: Number(limit),
      remaining: Number(remaining),
      resetAfter: fromWire(resetAfter),
    })),
  };
}
