//! Running the server: its settings, its embedded Redis, what it tells about itself, and its end.

mod deadlines;
mod embedded;
mod health;
mod logs;
mod metrics;
mod reflection;
mod settings;
mod shutdown;
mod top;
mod tracing;
