//! Digests that replicas agree on.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

/// The same in every process of one build, as page tokens need.
pub fn stable_hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}
