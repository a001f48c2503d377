//! A bar chart as SVG. It brings its own background, so that it reads on a dark page too.

use std::fmt::Write;

use crate::{report::number, row::Pair};

const WIDTH: usize = 760;
const LABELS_WIDTH: usize = 320;
const LONGEST_BAR: f64 = 350.0;
const ROW_HEIGHT: usize = 22;
const GROUP_GAP: usize = 12;

/// A bar for each row and one for its rival, each such pair on a scale of its own.
pub fn draw(pairs: &[Pair]) -> String {
    let (mut shapes, mut y) = (String::new(), 44);
    for (row, _) in pairs {
        let Some((rival, its_rate)) = &row.against else {
            continue;
        };
        let scale = LONGEST_BAR / row.figure.max(*its_rate);
        for (label, rate, color) in [
            (&row.name, row.figure, "#0969da"),
            (rival, *its_rate, "#afb8c1"),
        ] {
            let (length, baseline, rate) = ((rate * scale) as usize, y + 13, number(rate));
            let (label_x, rate_x) = (LABELS_WIDTH - 8, LABELS_WIDTH + length + 6);
            let _ = writeln!(
                shapes,
                r#"<text x="{label_x}" y="{baseline}" text-anchor="end">{label}</text>
<rect x="{LABELS_WIDTH}" y="{y}" width="{length}" height="17" rx="2" fill="{color}"/>
<text x="{rate_x}" y="{baseline}">{rate}</text>"#
            );
            y += ROW_HEIGHT;
        }
        y += GROUP_GAP;
    }
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" viewBox="0 0 {WIDTH} {y}" font-family="sans-serif" font-size="13" fill="#1f2328">
<rect width="100%" height="100%" rx="6" fill="#fff"/>
<text x="{LABELS_WIDTH}" y="28" font-weight="bold">Operations a second, with Tallybox in blue</text>
{shapes}</svg>
"##
    )
}
