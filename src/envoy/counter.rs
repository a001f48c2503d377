//! Names the counters of one call, all in one buffer.

use std::{fmt::Write, ops::Range};

use sha2::{Digest, Sha256};

/// A longer name is stored as its digest. Entries often hold a URL or a header: refusing a long one
/// would let it past a proxy that fails open, and keeping it whole would let it fill Redis.
const LONGEST_NAME: usize = 256;

/// Names read `4:edge4:user5:alice/60`: the domain, keys and values, each after its length so that
/// no text can pass for another, and then the window in seconds.
#[derive(Debug)]
pub struct CounterNames {
    text: String,
    /// Where the name that is being written starts.
    start: usize,
}

impl CounterNames {
    pub fn with_room_for(names: usize) -> Self {
        const USUAL_NAME: usize = 96;
        Self {
            text: String::with_capacity(names * USUAL_NAME),
            start: 0,
        }
    }

    /// Starts a name, and drops one that was left unfinished.
    pub fn begin(&mut self, domain: &str) {
        self.text.truncate(self.start);
        self.push(domain);
    }

    pub fn entry(&mut self, key: &str, value: &str) {
        self.push(key);
        self.push(value);
    }

    pub fn finish(&mut self, window_seconds: u32) -> Range<usize> {
        let _ = write!(self.text, "/{window_seconds}");
        if self.text.len() - self.start > LONGEST_NAME {
            let digest = Sha256::digest(&self.text[self.start..]);
            self.text.truncate(self.start);
            for byte in digest {
                let _ = write!(self.text, "{byte:02x}");
            }
        }
        let name = self.start..self.text.len();
        self.start = name.end;
        name
    }

    pub fn get(&self, name: Range<usize>) -> &[u8] {
        &self.text.as_bytes()[name]
    }

    fn push(&mut self, part: &str) {
        let _ = write!(self.text, "{}:{part}", part.len());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn name(domain: &str, entries: &[(&str, &str)], window_seconds: u32) -> Vec<u8> {
        let mut names = CounterNames::with_room_for(1);
        names.begin("left unfinished");
        names.begin(domain);
        for (key, value) in entries {
            names.entry(key, value);
        }
        let name = names.finish(window_seconds);
        names.get(name).to_vec()
    }

    /// Replicas of two versions share their counters during an upgrade.
    #[test]
    fn the_stored_name_is_stable() {
        assert_eq!(
            name("edge", &[("user", "alice")], 60),
            b"4:edge4:user5:alice/60"
        );
    }

    #[test]
    fn different_descriptors_never_share_a_counter() {
        let names = [
            name("d", &[("a", "b_c")], 1),
            name("d", &[("a_b", "c")], 1),
            name("d_a", &[("b", "c")], 1),
            name("d", &[("a", "b1:c1:d")], 1),
            name("d", &[("a", "b"), ("c", "d")], 1),
            name("d", &[("a", "b"), ("c", "d")], 60),
        ];

        assert_eq!(HashSet::from(names.clone()).len(), names.len());
    }

    #[test]
    fn long_values_get_short_names_of_their_own() {
        let [a, b] = ["a", "b"].map(|end| name("d", &[("url", &("é".repeat(50_000) + end))], 1));

        assert!(a.len() <= LONGEST_NAME);
        assert_ne!(a, b);
    }
}
