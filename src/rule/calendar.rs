//! The days, weeks, months and years of a time zone.

use std::fmt;

use jiff::{Timestamp, ToSpan, civil::Date, tz::TimeZone};

use crate::{
    error::{Error, Result},
    pb::{self, CalendarUnit},
};

#[derive(PartialEq)]
pub struct Calendar {
    unit: CalendarUnit,
    first_day: i8,
    zone: TimeZone,
}

impl Calendar {
    pub fn new(calendar: &pb::Calendar) -> Result<Self> {
        let unit = calendar.unit();
        let last_day = match unit {
            CalendarUnit::Unspecified => {
                return Err(Error::invalid("unit", "must be a day, week, month or year"));
            }
            CalendarUnit::Day | CalendarUnit::Year => 1,
            CalendarUnit::Week => 7,
            CalendarUnit::Month => 31,
        };
        if !(0..=last_day).contains(&calendar.first_day) {
            let problem =
                "must be from 1 to 7 for a week, from 1 to 31 for a month, and else unset";
            return Err(Error::invalid("first_day", problem));
        }
        let zone =
            match &*calendar.time_zone {
                "" => TimeZone::UTC,
                name => (TimeZone::get(name).ok().filter(|zone| !zone.is_unknown())).ok_or_else(
                    || Error::invalid("time_zone", format!("is no IANA time zone: {name:.64}")),
                )?,
            };
        Ok(Self {
            unit,
            first_day: calendar.first_day.max(1) as i8,
            zone,
        })
    }

    /// Where three windows in a row begin and end, of which the middle one holds `now`.
    ///
    /// Redis picks among them by its own clock, which may be a whole window off the server's.
    pub fn edges(&self, now: Timestamp) -> [Timestamp; 4] {
        let today = self.zone.to_datetime(now).date();
        let start = |windows_on| {
            let midnight = self.first_date(today, windows_on).into();
            let start = self.zone.to_timestamp(midnight);
            start.expect("today is far from the ends of time")
        };
        let own = start(0);
        match own <= now {
            true => [start(-1), own, start(1), start(2)],
            false => [start(-2), start(-1), own, start(1)],
        }
    }

    /// The first date of the window that is so many on from the one that starts in the day, week
    /// (from Monday), month or year of `today`.
    fn first_date(&self, today: Date, windows_on: i32) -> Date {
        match self.unit {
            CalendarUnit::Unspecified | CalendarUnit::Day => today + windows_on.days(),
            CalendarUnit::Week => {
                let ahead = self.first_day - today.weekday().to_monday_one_offset();
                today + (windows_on * 7 + i32::from(ahead)).days()
            }
            CalendarUnit::Month => {
                let month = today.first_of_month() + windows_on.months();
                month + (self.first_day.min(month.days_in_month()) - 1).days()
            }
            CalendarUnit::Year => today.first_of_year() + windows_on.years(),
        }
    }
}

/// Tells this calendar from any other. The usage of a rule with no name is stored under it.
impl fmt::Display for Calendar {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let zone = self.zone.iana_name().unwrap_or_default();
        write!(formatter, "{}/{}/{zone}", self.unit as i32, self.first_day)
    }
}

#[cfg(test)]
mod tests {
    use CalendarUnit::{Day, Month, Week, Year};

    use super::*;

    fn calendar(unit: CalendarUnit, first_day: i32, zone: &str) -> Calendar {
        let calendar = pb::Calendar {
            unit: unit.into(),
            time_zone: zone.into(),
            first_day,
        };
        Calendar::new(&calendar).unwrap()
    }

    /// `window` is its start and its end. It must hold its first instant and its last.
    #[track_caller]
    fn assert_window(calendar: &Calendar, window: &str) {
        let (start, end) = window.split_once(' ').unwrap();
        let [start, end] = [start, end].map(|time| time.parse::<Timestamp>().unwrap());
        for now in [start, end - 1.microsecond()] {
            assert_eq!(calendar.edges(now)[1..3], [start, end], "at {now}");
        }
    }

    #[test]
    fn a_day_on_which_the_clocks_change_has_23_or_25_hours() {
        let new_york = calendar(Day, 0, "America/New_York");
        assert_window(&new_york, "2024-03-10T05:00Z 2024-03-11T04:00Z");
        assert_window(&new_york, "2024-11-03T04:00Z 2024-11-04T05:00Z");
    }

    #[test]
    fn a_day_with_no_midnight_or_with_two_starts_at_its_first_instant() {
        let havana = calendar(Day, 0, "America/Havana");
        assert_window(&havana, "2024-03-10T01:00-04:00 2024-03-11T00:00-04:00");
        assert_window(&havana, "2024-11-03T00:00-04:00 2024-11-04T00:00-05:00");
    }

    #[test]
    fn a_month_too_short_for_the_first_day_uses_its_last() {
        let from_the_31st = calendar(Month, 31, "");
        for window in [
            "2024-01-31T00:00Z 2024-02-29T00:00Z",
            "2024-02-29T00:00Z 2024-03-31T00:00Z",
            "2024-03-31T00:00Z 2024-04-30T00:00Z",
            "2024-12-31T00:00Z 2025-01-31T00:00Z",
            "2025-02-28T00:00Z 2025-03-31T00:00Z",
        ] {
            assert_window(&from_the_31st, window);
        }
    }

    #[test]
    fn weeks_months_and_years_follow_their_zone() {
        let berlin = |unit, first_day| calendar(unit, first_day, "Europe/Berlin");
        assert_window(
            &berlin(Day, 0),
            "2024-02-29T00:00+01:00 2024-03-01T00:00+01:00",
        );
        assert_window(
            &berlin(Week, 0),
            "2024-03-25T00:00+01:00 2024-04-01T00:00+02:00",
        );
        assert_window(
            &berlin(Week, 7),
            "2024-12-29T00:00+01:00 2025-01-05T00:00+01:00",
        );
        assert_window(
            &berlin(Month, 0),
            "2024-10-01T00:00+02:00 2024-11-01T00:00+01:00",
        );
        assert_window(
            &berlin(Year, 0),
            "2024-01-01T00:00+01:00 2025-01-01T00:00+01:00",
        );
    }

    #[test]
    fn the_spelling_of_a_zone_does_not_split_its_usage() {
        let label = |first_day, zone| calendar(Month, first_day, zone).to_string();
        assert_eq!(label(0, "europe/berlin"), label(1, "Europe/Berlin"));
        assert_eq!(label(0, ""), label(0, "UTC"));
    }
}
