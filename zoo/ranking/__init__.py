"""`zoo rank` and `zoo compare`: train layers on skills, and set them against others.

`suite` lists the skills. `training` trains a `Candidate` on one, which gives a `SkillResult`, and
`significance` tests the differences between those. The rest shows them.
"""
