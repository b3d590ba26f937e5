"""The report's style sheet."""

STYLE = """
:root { color-scheme: light dark; --page: #f6f5f2; --card: #fff; --ink: #1f2328; --muted: #636a73;
  --rule: #e3e1dc; --link: #a8430f }
@media (prefers-color-scheme: dark) {
  :root { --page: #16171a; --card: #1f2125; --ink: #e8e6e3; --muted: #9ba1a9; --rule: #34373d;
    --link: #f0935f } }
.s0 { --series: #d9622b } .s1 { --series: #3a7ca5 } .s2 { --series: #9a9fa6 }
.s3 { --series: #4c9f70 } .s4 { --series: #e0b03c } .s5 { --series: #8c6bb1 }
* { box-sizing: border-box }
body { margin: 0 auto; max-width: 1120px; padding: 28px 20px 48px; background: var(--page);
  color: var(--ink); font: 14px/1.45 system-ui, sans-serif }
h1 { margin: 0; font-size: 26px } h2 { margin: 32px 0 12px; font-size: 18px }
h3 { margin: 0; font-size: 14px } p { margin: 2px 0 10px } a { color: var(--link) }
h1, p, summary, li { overflow-wrap: anywhere }
.muted { color: var(--muted) } .note { margin: 8px 0 0 }
.tiles, .cards { display: grid; gap: 12px; margin: 12px 0 }
.tiles { grid-template-columns: repeat(auto-fit, minmax(150px, 1fr)); margin-top: 18px }
.cards { grid-template-columns: repeat(auto-fit, minmax(min(310px, 100%), 1fr)) }
.card { min-width: 0; padding: 14px 16px; background: var(--card); border: 1px solid var(--rule);
  border-radius: 8px }
.tiles b { display: block; font-size: 22px }
.scroll { overflow-x: auto }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 4px 14px 4px 0; white-space: nowrap; unicode-bidi: isolate }
th:last-child, td:last-child { padding-right: 0 }
th { color: var(--muted); font-weight: 500 } td { border-top: 1px solid var(--rule) }
.text { text-align: left; max-width: 22em; overflow: hidden; text-overflow: ellipsis }
.number { text-align: right }
svg { display: block; width: 100%; max-width: 620px }
svg line { stroke: var(--rule) } svg text { fill: var(--muted); font-size: 11.5px }
svg rect { fill: var(--series) } svg g:hover { opacity: .75 }
i { background: var(--series); print-color-adjust: exact }
.legend { display: flex; flex-wrap: wrap; gap: 2px 16px; margin: 8px 0 0; padding: 0;
  list-style: none }
.legend i, td i { display: inline-block; width: 10px; height: 10px; margin-right: 6px;
  border-radius: 2px }
.shares { display: flex; gap: 2px; height: 26px; margin: 14px 0 }
.shares i { min-width: 2px; border-radius: 3px }
details { margin-top: 14px; padding-top: 12px; border-top: 1px solid var(--rule) }
summary { cursor: pointer } summary b { margin-right: 10px; font-size: 16px }
"""
