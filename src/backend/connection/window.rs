//! How much one connection may have in flight.
//!
//! Enough to keep Redis busy across the network, and no more: work that waits here can still be
//! shared fairly, refused or withdrawn, and work that waits in Redis cannot. As in TCP's BBR, the
//! window is the rate at which work comes back, times the round trip plus a small delay.

use std::{
    ops::{AddAssign, SubAssign},
    time::Duration,
};

pub const MOST_PIPELINES: usize = 64;

/// How long work may wait in Redis.
const TOLERATED_DELAY: Duration = Duration::from_millis(5);
/// A round trip also takes this many of its worker's passes over its tasks. Sending less would
/// not shorten those.
const PASSES: u32 = 3;
/// In units of [`crate::backend::request::Request::cost`].
const SMALLEST: usize = 64;
const INITIAL: usize = 32 << 10;
const LARGEST: usize = 1 << 20;
/// The bytes that the pipelines in flight may carry, there and back. This bounds Redis's buffers.
const MOST_BYTES: usize = 40 << 20;

/// What some requests weigh.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub cost: usize,
    pub reads: usize,
    pub bytes: usize,
}

pub struct Window {
    limit: usize,
    in_flight: Load,
    pipelines: usize,
    /// A round trip to a Redis that has nothing else to do.
    distance: Duration,
    /// How long a unit of cost has lately taken, while there was a backlog.
    pace: Duration,
}

/// The state of the window as a pipeline left.
pub struct Departure {
    load: Load,
    cost_in_flight: usize,
    pub left_backlog: bool,
}

impl Default for Window {
    fn default() -> Self {
        Self {
            limit: INITIAL,
            in_flight: Load::default(),
            pipelines: 0,
            distance: Duration::ZERO,
            pace: Duration::ZERO,
        }
    }
}

impl Window {
    /// A new connection's handshake is the first measure of the distance.
    pub fn connected(&mut self, took: Duration) {
        self.distance = took;
    }

    pub fn is_idle(&self) -> bool {
        self.pipelines == 0
    }

    /// Nearby, a few large pipelines cost less than many small ones. Further away it takes more of
    /// them, if a call is not to wait for one to return.
    pub fn has_room_for_pipeline(&self) -> bool {
        let most = 4 + self.distance.as_micros() as usize / 250;
        self.pipelines < most.min(MOST_PIPELINES)
    }

    /// Whether a pipeline that holds `so_far` can take `more`.
    pub fn has_room(&self, so_far: Load, more: Load) -> bool {
        let cost = self.in_flight.cost + so_far.cost;
        cost == 0 || (cost < self.limit && more.bytes <= self.free_bytes(so_far))
    }

    pub fn free_bytes(&self, so_far: Load) -> usize {
        MOST_BYTES.saturating_sub(self.in_flight.bytes + so_far.bytes)
    }

    pub fn reads_in_flight(&self) -> usize {
        self.in_flight.reads
    }

    /// How long it will take to send this much.
    pub fn time_for(&self, cost: usize) -> Duration {
        self.pace.mul_f64(cost as f64)
    }

    pub fn depart(&mut self, load: Load, left_backlog: bool) -> Departure {
        self.in_flight += load;
        self.pipelines += 1;
        Departure {
            load,
            cost_in_flight: self.in_flight.cost,
            left_backlog,
        }
    }

    pub fn arrive(&mut self, departure: Departure, took: Duration, pass: Duration) {
        self.in_flight -= departure.load;
        self.pipelines -= 1;
        let cost = departure.cost_in_flight;
        // So little work cannot be what took the time: Redis, or its replica, is further away.
        self.distance = match cost < SMALLEST || self.limit == SMALLEST {
            true => took.min((self.distance * 3 + took) / 4),
            false => took.min(self.distance),
        };
        if departure.left_backlog {
            self.pace = (self.pace * 3 + took / cost as u32) / 4;
        }

        let tolerated = self.distance + TOLERATED_DELAY + pass * PASSES;
        let fitting = (cost as f64 * tolerated.div_duration_f64(took)) as usize;
        if took <= tolerated {
            self.limit = self.limit.max(fitting.min(LARGEST));
        } else if cost >= SMALLEST {
            self.limit = fitting.max(SMALLEST);
        }
    }
}

impl AddAssign for Load {
    fn add_assign(&mut self, more: Self) {
        self.cost += more.cost;
        self.reads += more.reads;
        self.bytes += more.bytes;
    }
}

impl SubAssign for Load {
    fn sub_assign(&mut self, less: Self) {
        self.cost -= less.cost;
        self.reads -= less.reads;
        self.bytes -= less.bytes;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The window after many full pipelines to a Redis that takes this long over each unit of cost.
    fn settled_limit(handshake: Duration, distance: Duration, pace: Duration) -> usize {
        let mut window = Window::default();
        window.connected(handshake);
        for _ in 0..100 {
            let cost = window.limit;
            let load = Load {
                cost,
                ..Load::default()
            };
            let departure = window.depart(load, true);
            window.arrive(departure, distance + pace * cost as u32, Duration::ZERO);
        }
        window.limit
    }

    #[test]
    fn the_window_holds_what_redis_does_in_the_tolerated_delay() {
        for (distance, pace) in [(0, 1), (5, 1), (1, 10)] {
            let (distance, pace) = (Duration::from_millis(distance), Duration::from_micros(pace));

            let delay = pace * settled_limit(distance, distance, pace) as u32;

            assert!(delay.abs_diff(TOLERATED_DELAY) < TOLERATED_DELAY / 10);
        }
    }

    #[test]
    fn the_window_opens_again_when_redis_is_further_than_the_handshake_said() {
        let (distance, pace) = (Duration::from_millis(20), Duration::from_micros(1));

        assert!(settled_limit(Duration::ZERO, distance, pace) > 10 * SMALLEST);
    }
}
