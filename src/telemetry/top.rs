//! The busiest keys of about the last minute, in constant memory.
//!
//! A HeavyKeeper sketch finds them for one span of time, and the findings of the last few spans are
//! added up. A busy server samples: the sketch counts in units, which grow with the traffic.

use std::{
    collections::VecDeque,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use foldhash::HashMap;
use heavykeeper::TopK;
use parking_lot::Mutex;

use crate::namespace::Key;

const MEMORY: Duration = Duration::from_secs(60);
const SPAN: Duration = Duration::from_secs(10);
const MOST_SPANS: usize = 12;
/// What a span should count. It ends early at four times as many.
const UNITS_PER_SPAN: u64 = 20_000;
/// More than any list, so that a quiet namespace has some too.
const KEYS_PER_SPAN: usize = 256;
/// A longer key stands as its start.
const LONGEST_KEY: usize = 512;

pub struct Top {
    pub calls: Ranking,
    pub bytes: Ranking,
    pub denials: Ranking,
}

pub struct Ranking {
    /// A copy of the current span's, so that what is not sampled takes no lock.
    unit: AtomicU64,
    smallest_unit: u64,
    spans: Mutex<Spans>,
}

struct Spans {
    sketch: TopK<Key>,
    units: u64,
    began: Instant,
    /// When each began, and what it found.
    earlier: VecDeque<(Instant, Vec<(Key, u64)>)>,
}

impl Default for Top {
    fn default() -> Self {
        Self {
            calls: Ranking::new(1),
            bytes: Ranking::new(64),
            denials: Ranking::new(1),
        }
    }
}

impl Ranking {
    fn new(smallest_unit: u64) -> Self {
        Self {
            unit: smallest_unit.into(),
            smallest_unit,
            spans: Mutex::new(Spans {
                sketch: sketch(),
                units: 0,
                began: Instant::now(),
                earlier: VecDeque::new(),
            }),
        }
    }

    pub fn record(&self, key: &Key, amount: usize) {
        let unit = self.unit.load(Relaxed);
        // Rounded up or down at random, so that it is right on average.
        let units = (amount as u64 + rand::random_range(0..unit)) / unit;
        if units > 0 && !key.is_helper() {
            let spans = &mut *self.spans.lock();
            self.end_span_if_due(spans);
            spans.sketch.add(&key.start(LONGEST_KEY), units);
            spans.units += units;
        }
    }

    /// Each key's amount per second, largest first.
    pub fn rates(&self) -> Vec<(Key, f64)> {
        let spans = &mut *self.spans.lock();
        self.end_span_if_due(spans);
        let mut totals = HashMap::<Key, u64>::default();
        let earlier = spans.earlier.iter().flat_map(|(_, found)| found.clone());
        for (key, amount) in earlier.chain(self.findings(spans)) {
            *totals.entry(key).or_default() += amount;
        }
        let began = spans
            .earlier
            .front()
            .map_or(spans.began, |(began, _)| *began);
        let seconds = began.elapsed().as_secs_f64().max(1.0);
        let rates = totals
            .into_iter()
            .map(|(key, total)| (key, total as f64 / seconds));
        let mut rates: Vec<_> = rates.collect();
        rates.sort_by(|one, other| other.1.total_cmp(&one.1));
        rates
    }

    fn end_span_if_due(&self, spans: &mut Spans) {
        let took = spans.began.elapsed();
        if took < SPAN && spans.units < 4 * UNITS_PER_SPAN {
            return;
        }
        let found = self.findings(spans);
        spans.earlier.push_back((spans.began, found));
        let is_old = |(began, _): &mut (Instant, _)| began.elapsed() > MEMORY + SPAN;
        while spans.earlier.pop_front_if(is_old).is_some() {}
        if spans.earlier.len() > MOST_SPANS {
            spans.earlier.pop_front();
        }

        let amount = (spans.units * self.unit.load(Relaxed)) as f64;
        let per_span = amount * SPAN.div_duration_f64(took.max(SPAN / 100));
        let unit = per_span as u64 / UNITS_PER_SPAN;
        self.unit.store(unit.max(self.smallest_unit), Relaxed);
        (spans.sketch, spans.units, spans.began) = (sketch(), 0, Instant::now());
    }

    fn findings(&self, spans: &Spans) -> Vec<(Key, u64)> {
        let (found, unit) = (spans.sketch.list().into_iter(), self.unit.load(Relaxed));
        found.map(|it| (it.item, it.count * unit)).collect()
    }
}

fn sketch() -> TopK<Key> {
    TopK::new(KEYS_PER_SPAN, 4096, 3, 0.9)
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;
    use crate::namespace::Namespace;

    #[test]
    fn the_busiest_of_a_million_keys_are_found() {
        let (ranking, namespace) = (Ranking::new(1), "shop".parse::<Namespace>().unwrap());
        let mut random = StdRng::seed_from_u64(1);
        let key = |rank: u64| namespace.key(&rank.to_string());

        for _ in 0..500_000 {
            // Zipf's law: the logarithm of the rank is spread evenly.
            ranking.record(&key(1e6_f64.powf(random.random()) as u64), 1);
        }

        // So short a burst is sampled too thinly to tell the tenth from the eleventh.
        let busiest = [1, 2].map(key);
        let found = ranking.rates().into_iter().take(10);
        assert_eq!(found.filter(|(key, _)| busiest.contains(key)).count(), 2);
    }
}
