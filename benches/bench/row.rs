//! One figure, with what it is compared to and its target.

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

#[derive(Clone)]
pub struct Row {
    pub name: String,
    pub figure: f64,
    pub unit: &'static str,
    /// The name and the value of what the figure is divided by.
    pub against: Option<(String, f64)>,
    /// The row of the baseline that gives that value.
    baseline_row: Option<String>,
    pub target: Option<Target>,
    /// Whether the target is missed whatever the figure, for a cause that a note gives.
    is_spoilt: bool,
    pub notes: Vec<String>,
}

impl Row {
    pub fn new(name: impl Into<String>, figure: f64, unit: &'static str) -> Self {
        Self {
            name: name.into(),
            figure,
            unit,
            against: None,
            baseline_row: None,
            target: None,
            is_spoilt: false,
            notes: Vec::new(),
        }
    }

    pub fn rate(name: impl Into<String>, per_second: f64) -> Self {
        Self::new(name, per_second, "a second")
    }

    pub fn against(mut self, name: impl Into<String>, value: f64) -> Self {
        self.against = Some((name.into(), value));
        self
    }

    /// Divides it by the figure that the baseline has in the row of this name.
    pub fn against_baseline(mut self, row: &str) -> Self {
        self.baseline_row = Some(row.to_owned());
        self.against(format!("the baseline's {row}"), f64::NAN)
    }

    pub fn at_least(mut self, bound: f64) -> Self {
        self.target = Some(Target::AtLeast(bound));
        self
    }

    pub fn at_most(mut self, bound: f64) -> Self {
        self.target = Some(Target::AtMost(bound));
        self
    }

    pub fn note(mut self, note: impl ToString) -> Self {
        self.notes.push(note.to_string());
        self
    }

    /// A further condition of the target, and what to say if it does not hold.
    pub fn provided(mut self, holds: bool, otherwise: impl ToString) -> Self {
        self.is_spoilt |= !holds;
        if holds { self } else { self.note(otherwise) }
    }

    /// What the target is about: the ratio if there is one, and else the figure.
    pub fn result(&self) -> f64 {
        self.figure / self.against.as_ref().map_or(1.0, |(_, value)| *value)
    }

    /// `None` if there is no target, or no baseline to judge it by.
    pub fn is_met(&self) -> Option<bool> {
        if self.baseline_row.is_some() && self.result().is_nan() {
            return None;
        }
        let is_within = match self.target? {
            Target::AtLeast(bound) => self.result() >= bound,
            Target::AtMost(bound) => self.result() <= bound,
        };
        // The cost of a call is infinite if none ended in time, and anything is less than that.
        let is_measured = self.against.as_ref().is_none_or(|(_, it)| it.is_finite());
        Some(is_within && is_measured && !self.is_spoilt)
    }
}

/// The rows of a group, measured once on the server and once on the baseline.
pub struct Round {
    rows: Vec<Row>,
    baseline: Vec<Row>,
}

impl Round {
    pub fn new(mut rows: Vec<Row>, baseline: Vec<Row>) -> Self {
        for row in &mut rows {
            let earlier = row
                .baseline_row
                .as_ref()
                .and_then(|name| named(&baseline, name));
            if let (Some(earlier), Some((_, value))) = (earlier, &mut row.against) {
                *value = earlier.figure;
            }
        }
        Self { rows, baseline }
    }
}

/// A row of the server, and the same row of the baseline if that supports it.
pub type Pair<'a> = (&'a Row, Option<&'a Row>);

pub fn medians(rounds: &[Round]) -> Vec<Pair<'_>> {
    let first = rounds.first().into_iter().flat_map(|round| &round.rows);
    let pair = |row: &Row| {
        let ours = median(rounds.iter().map(|round| &round.rows[..]), &row.name)?;
        let theirs = median(rounds.iter().map(|round| &round.baseline[..]), &row.name);
        Some((ours, theirs))
    };
    first.filter_map(pair).collect()
}

/// The row from the round with the middle result, or from one that was spoilt.
fn median<'a>(rounds: impl Iterator<Item = &'a [Row]>, name: &str) -> Option<&'a Row> {
    let mut rows: Vec<_> = rounds.filter_map(|rows| named(rows, name)).collect();
    rows.sort_by(|a, b| (a.result().total_cmp(&b.result())).then(a.figure.total_cmp(&b.figure)));
    let spoilt = rows.iter().find(|row| row.is_spoilt);
    spoilt.or(rows.get(rows.len() / 2)).copied()
}

fn named<'a>(rows: &'a [Row], name: &str) -> Option<&'a Row> {
    rows.iter().find(|row| row.name == name)
}
