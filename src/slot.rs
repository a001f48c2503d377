//! Redis Cluster's hash slots.

use std::sync::LazyLock;

pub const SLOTS: usize = 16384;
pub const TAG_LENGTH: usize = 4;

/// The slot of a key: that of its first non-empty `{tag}`, or of the whole key.
pub fn of(key: &[u8]) -> u16 {
    let tag = key.iter().position(|&byte| byte == b'{').and_then(|open| {
        let rest = &key[open + 1..];
        let close = rest.iter().position(|&byte| byte == b'}')?;
        (close > 0).then(|| &rest[..close])
    });
    crc16::State::<crc16::XMODEM>::calculate(tag.unwrap_or(key)) % SLOTS as u16
}

/// The alphabetically first word of four lower-case letters that hashes to `slot`.
///
/// These words are part of stored helper keys, so the choice must never change.
pub fn tag(slot: u16) -> [u8; TAG_LENGTH] {
    static TAGS: LazyLock<Vec<[u8; TAG_LENGTH]>> = LazyLock::new(|| {
        let mut tags = vec![[0; TAG_LENGTH]; SLOTS];
        for number in (0..26_u32.pow(4)).rev() {
            let word = [3, 2, 1, 0].map(|place| b'a' + (number / 26_u32.pow(place) % 26) as u8);
            tags[usize::from(of(&word))] = word;
        }
        tags
    });
    TAGS[usize::from(slot)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slots_follow_the_hash_tag_rules() {
        assert_eq!(of(b"123456789"), 0x31C3);
        assert_eq!(of(b"a{user}b{other}"), of(b"user"));
        assert_eq!(of(b"a{{b}}"), of(b"{b"));
        assert_ne!(of(b"a{}{b}"), of(b"b"));
    }

    #[test]
    fn every_slot_has_a_tag() {
        for slot in 0..SLOTS as u16 {
            assert!(tag(slot).iter().all(u8::is_ascii_lowercase));
            assert_eq!(of(&tag(slot)), slot);
        }
    }
}
