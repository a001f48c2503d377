//! Sharing one server: who may do what, and that nobody can take it down.

mod access;
mod caps;
mod connections;
mod reload;
mod transport;
