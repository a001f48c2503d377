//! Patterns in which each `*` stands for any text, or none.

#[derive(Debug)]
pub struct Wildcard {
    prefix: String,
    middle: Vec<String>,
    suffix: String,
}

impl Wildcard {
    /// `None` if `pattern` has no `*`.
    pub fn new(pattern: &str) -> Option<Self> {
        let mut literals = pattern.split('*').map(str::to_owned);
        Some(Self {
            prefix: literals.next()?,
            suffix: literals.next_back()?,
            middle: literals.collect(),
        })
    }

    /// Takes linear time: the earliest place for each literal leaves the most room for the next,
    /// so there is nothing to backtrack to.
    pub fn matches(&self, text: &str) -> bool {
        text.strip_prefix(&self.prefix)
            .and_then(|rest| rest.strip_suffix(&self.suffix))
            .and_then(|rest| {
                self.middle
                    .iter()
                    .try_fold(rest, |rest, literal| Some(rest.split_once(literal)?.1))
            })
            .is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_without_a_star_is_no_pattern() {
        assert!(Wildcard::new("/api/?[a-z]+").is_none());
    }

    #[test]
    fn a_star_stands_for_any_text_and_literals_never_overlap() {
        for (pattern, text, matches) in [
            ("*", "", true),
            ("/api/*", "/api/", true),
            ("/api/*", "/api", false),
            ("*.png", "é.png", true),
            ("*.png", "axpng", false),
            ("a**b", "ab", true),
            ("a*b*c*d", "a-c-b-c-d", true),
            ("a*b*c*d", "a-c-b-d", false),
            ("ab*ba", "aba", false),
            ("a*b*b", "ab", false),
        ] {
            let wildcard = Wildcard::new(pattern).unwrap();
            assert_eq!(wildcard.matches(text), matches, "{pattern} on {text}");
        }
    }
}
