package io.tallybox.client;

/** A function that may throw a checked exception, which then reaches its caller unwrapped. */
@FunctionalInterface
public interface Task<A, R, E extends Exception> {
  /** Does the work. */
  R run(A argument) throws E;
}
