//! Exact counters.

use std::time::Duration;

use crate::{
    client::{
        Call, Client,
        convert::{from_wire, to_wire},
    },
    pb,
};

/// A counter within its window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// The count in this window, this increment included.
    pub count: i64,
    /// The time until the window ends.
    pub reset_after: Duration,
}

/// A counter after an increment that has a bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bounded {
    /// The count, which is unchanged if `refused`.
    pub value: i64,
    /// Whether the bound stopped it.
    pub refused: bool,
}

/// # Counters
impl Client {
    /// Reads a counter.
    pub fn get_int(&self, key: impl Into<String>) -> Call<'_, pb::GetIntRequest, Option<i64>> {
        let request = pb::GetIntRequest { key: key.into() };
        self.read(request, |response| response.found.then_some(response.value))
    }

    /// Adds one to a counter, or the amount given to `by`, and returns the new count.
    pub fn incr(&self, key: impl Into<String>) -> Call<'_, pb::IncrRequest, i64> {
        let request = pb::IncrRequest {
            key: key.into(),
            ..Default::default()
        };
        self.count(request, |response| response.value)
    }

    /// Adds to a counter that starts again one `window` after its first increment. The window must
    /// be a whole number of milliseconds.
    pub fn incr_fixed_window(
        &self,
        key: impl Into<String>,
        window: Duration,
    ) -> Call<'_, pb::IncrFixedWindowRequest, Window> {
        let (key, window) = (key.into(), to_wire(window));
        let request = pb::IncrFixedWindowRequest {
            key,
            window,
            ..Default::default()
        };
        self.count(request, |response| Window {
            count: response.count,
            reset_after: from_wire(response.reset_after),
        })
    }
}

impl<'a, T> Call<'a, pb::IncrRequest, T> {
    /// Adds this instead of one. It may be zero or negative.
    pub fn by(mut self, amount: i64) -> Self {
        self.request.by = Some(amount);
        self
    }

    /// Refuses a decrement that would end below this.
    pub fn min(mut self, min: i64) -> Call<'a, pb::IncrRequest, Bounded> {
        self.request.min = Some(min);
        self.answering(bounded)
    }

    /// Refuses an increment that would end above this.
    pub fn max(mut self, max: i64) -> Call<'a, pb::IncrRequest, Bounded> {
        self.request.max = Some(max);
        self.answering(bounded)
    }

    /// Gives the counter this TTL if it has none.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.request.ttl = to_wire(ttl);
        self
    }
}

fn bounded(pb::IncrResponse { value, refused, .. }: pb::IncrResponse) -> Bounded {
    Bounded { value, refused }
}

impl Call<'_, pb::IncrFixedWindowRequest, Window> {
    /// Adds this instead of one. It must be positive.
    pub fn by(mut self, amount: i64) -> Self {
        self.request.by = Some(amount);
        self
    }
}
